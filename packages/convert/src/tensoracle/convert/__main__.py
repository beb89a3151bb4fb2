import sys

from tensoracle.convert.command import main

sys.exit(main())
