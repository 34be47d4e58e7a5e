import sys

from tritune.coordinator.cli import main

sys.exit(main())
