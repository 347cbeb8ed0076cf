"""`scripts` is not in the wheel, so these tests import it from the repository root."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
