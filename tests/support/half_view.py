"""A user's own selector."""

from tvc import LookView


class RightHalf:
    """Shows the right half of the second image."""

    def views(self, scene):
        return [LookView(image=1, box=(0.5, 0, 1, 1))]
