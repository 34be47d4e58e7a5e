import sys

from tritune.agent.cli import main

sys.exit(main())
