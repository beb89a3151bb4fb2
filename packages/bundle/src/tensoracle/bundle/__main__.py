import sys

from tensoracle.bundle.command import main

sys.exit(main())
