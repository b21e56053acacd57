import sys

from aclmpi.cli import main

sys.exit(main())
