import sys

from mmproj.cli import main

sys.exit(main())
