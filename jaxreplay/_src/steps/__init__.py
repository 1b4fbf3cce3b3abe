"""What users pass in and get back: steps and their fields, batches, and returns."""

from jaxreplay._src.steps.batch import Batch, Index
from jaxreplay._src.steps.fields import FLAGS, Fields, functions_of
from jaxreplay._src.steps.rows import Picked, Rows
from jaxreplay._src.steps.schema import Path, Schema, children, path_of, show
