"""python -m tests.e2e.devices.bochs SOURCE TARGET [pytest's arguments]"""

import os
import subprocess
import sys
from pathlib import Path

from tests.e2e.devices.bochs.machine import started

source, target, *arguments = sys.argv[1:]
with started(Path(source).resolve()) as socket:
    settings = os.environ | {"BOCHS_SOCKET": str(socket), "BOCHS_TARGET": target}
    sys.exit(subprocess.call([sys.executable, "-m", "pytest", "-p", f"{__package__}.plugin", *arguments], env=settings))
