import sys

from minilm.command import main

sys.exit(main())
