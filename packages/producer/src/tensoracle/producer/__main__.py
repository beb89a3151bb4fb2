import sys

from tensoracle.producer.command import main

sys.exit(main())
