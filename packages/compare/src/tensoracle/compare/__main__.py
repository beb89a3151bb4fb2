import sys

from tensoracle.compare.command import main

sys.exit(main())
