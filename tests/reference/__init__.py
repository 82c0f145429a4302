"""Neural fields in float64 NumPy, written from the formats and sharing no code with the package.

Every formula also takes complex values and branches on real parts alone. A step along the
imaginary axis then gives exact directional derivatives, which is how second order is computed.
Third order is a central difference of that, within the same cells.
"""

from tests.reference.field import ReferenceField
from tests.reference.losses import LOSSES, loss_and_gradient
from tests.reference.numbers import relative_error, round_to

__all__ = ["LOSSES", "ReferenceField", "loss_and_gradient", "relative_error", "round_to"]
