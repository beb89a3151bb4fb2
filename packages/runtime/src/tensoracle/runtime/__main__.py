import sys

from tensoracle.runtime.commands.program import main

sys.exit(main())
