import sys

from tensoracle.cache.command import main

sys.exit(main())
