"""The one exception that means "run this call's Python instead"."""


class Obstacle(Exception):
    """Why a call can have no plan. It reads as the end of a sentence about the call."""
