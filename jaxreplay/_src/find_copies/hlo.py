"""Parses the HLO text of a compiled program, and follows large arrays through it."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)$")
_ASSIGNMENT = re.compile(r"^\s+(ROOT )?%\S+ = ")
_CALLEES = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_ALIAS = re.compile(r"\((\d+), \{[\d,]*\}, \w+-alias\)")
_NAME = re.compile(r"%([\w.-]+)")
_WRITTEN = re.compile(r"\{(\d*)\}: \((\d+), \{\}\)")

_IN_PLACE = {"scatter", "dynamic-update-slice", "native kernel"}
CONTROL = {"while", "call", "conditional"}
# These launch no kernel: they only refer to memory, or wait for another instruction.
NO_WORK = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("opt-barrier", "add-dependency", "after-all", "copy-done", "slice-done", "async-done"),
}


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a compiled program's HLO text."""

    computation: str
    opcode: str
    shape: str
    sizes: list[int]  # The number of elements in each array of the result.
    operands: list[str]
    callees: list[str]
    number: int | None  # Which parameter it is, or which element of a tuple it takes.
    attributes: str

    @property
    def is_caching(self) -> bool:
        """Whether it moves an array to or from a TPU's on-chip memory, as a cache would."""
        if self.opcode in ("copy-start", "slice-start"):
            return "S(1)" in self.shape
        return 'custom_call_target="ConcatBitcast"' in self.attributes

    @property
    def written_in_place(self) -> dict[int, str]:
        """For a call of the native kernel, the operand whose memory each of its results reuses."""
        pairs = _WRITTEN.findall(self.attributes)
        return {int(result or 0): self.operands[int(operand)] for result, operand in pairs}


class HloModule:
    """A compiled program, parsed from its HLO text."""

    def __init__(self, text: str):
        self.instructions: dict[str, Instruction] = {}
        self.bodies: dict[str, list[Instruction]] = {}
        self.roots: dict[str, Instruction] = {}
        self.callers: dict[str, Instruction] = {}
        # The numbers of the inputs whose memory an output reuses.
        self.donated = {int(number) for number in _ALIAS.findall(text.partition("\n")[0])}
        self.entry = computation = ""
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                computation = match[2]
                self.entry = computation if match[1] else self.entry
            elif match := _INSTRUCTION.match(line):
                instruction = self.instructions[match[2]] = _parse(computation, *match.groups()[2:])
                self.bodies.setdefault(computation, []).append(instruction)
                self.callers |= dict.fromkeys(instruction.callees, instruction)
                if match[1]:
                    self.roots[computation] = instruction
            elif _ASSIGNMENT.match(line):
                raise ValueError(f"the compiler's line {line.strip()[:80]!r} can't be read")
        if self.entry not in self.roots:
            raise ValueError("the compiler gave no program that can be read")

    @property
    def inputs(self) -> list[Instruction]:
        found = [each for each in self.bodies[self.entry] if each.opcode == "parameter"]
        return sorted(found, key=lambda each: each.number or 0)

    def _opcodes(self, instruction: Instruction, size: int) -> set[str]:
        """Returns the operations by which an instruction or a fusion makes an array of `size`."""
        if size not in instruction.sizes or instruction.is_caching:
            return set()
        if instruction.opcode != "fusion":
            return {instruction.opcode} - NO_WORK - CONTROL
        body = self.bodies[instruction.callees[0]]
        return set().union(*(self._opcodes(each, size) for each in body))

    def writes(self, size: int) -> Iterator[tuple[Instruction, set[str]]]:
        """Yields each input that an array of `size` is made from, with the operations used."""
        for instruction in self.instructions.values():
            caller = self.callers.get(instruction.computation)
            if caller and caller.opcode not in CONTROL:
                continue
            if opcodes := self._opcodes(instruction, size):
                for operand in self._operands(instruction, size):
                    if source := self._source(operand, size):
                        yield source, opcodes

    def _operands(self, instruction: Instruction, size: int) -> list[Instruction]:
        is_kernel = instruction.opcode == "native kernel"  # It copies no operand that it reads.
        names = instruction.written_in_place.values() if is_kernel else instruction.operands
        operands = (self.instructions[name] for name in names)
        return [each for each in operands if each.sizes == [size]]

    def _source(self, instruction: Instruction, size: int) -> Instruction | None:
        """Traces an instruction's result, an array of `size`, back to the input it came from."""
        path: tuple[int, ...] = ()  # Where that array is among nested tuples.
        while True:
            operands = [self.instructions[name] for name in instruction.operands]
            opcode, number = instruction.opcode, instruction.number or 0
            if opcode == "parameter":
                caller = self.callers.get(instruction.computation)
                if caller is None:
                    return instruction if instruction.computation == self.entry else None
                if caller.opcode == "conditional":
                    number = 1 + caller.callees.index(instruction.computation)
                instruction = self.instructions[caller.operands[number]]
            elif opcode == "get-tuple-element":
                instruction, path = operands[0], (number, *path)
            elif opcode == "tuple":
                instruction, path = operands[path[0]], path[1:]
            elif (
                opcode in ("while", "opt-barrier", "copy-start", "copy-done", "slice-done")
                or instruction.is_caching
            ):
                instruction = operands[0]
            elif opcode == "native kernel":
                if (name := instruction.written_in_place.get(path[0] if path else 0)) is None:
                    return None
                instruction, path = self.instructions[name], ()
            elif opcode in CONTROL:
                instruction = self.roots[instruction.callees[0]]
            else:
                sources = (self._source(each, size) for each in self._operands(instruction, size))
                return next(filter(None, sources), None)


def is_in_place(opcodes: set[str]) -> bool:
    """Whether these operations change part of an array and leave the rest untouched."""
    # A TPU's scatter views its array in another shape, which moves nothing.
    return bool(opcodes & _IN_PLACE) and opcodes <= _IN_PLACE | {"reshape"}


def _parse(computation: str, shape: str, opcode: str, text: str) -> Instruction:
    # Older versions print each operand's type, which may have parentheses of its own.
    depths = itertools.accumulate({"(": 1, ")": -1}.get(letter, 0) for letter in text)
    end = next((i for i, depth in enumerate(depths) if depth < 0), len(text))
    operands, rest = text[:end], text[end + 1 :]
    arrays = re.findall(r"\w+\[([\d,]*)\]", shape)
    number = re.match(r"(\d+)$", operands) or re.match(r", index=(\d+)", rest)
    return Instruction(
        computation=computation,
        opcode="native kernel" if 'custom_call_target="jaxreplay-' in rest else opcode,
        shape=shape,
        sizes=[math.prod(int(n) for n in axes.split(",") if n) for axes in arrays],
        operands=_NAME.findall(operands),
        callees=[name for group in _CALLEES.findall(rest) for name in _NAME.findall(group)],
        number=number and int(number[1]),
        attributes=rest,
    )
