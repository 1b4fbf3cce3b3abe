"""A buffer that is split over several devices."""
