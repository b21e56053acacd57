import sys

from aclmpi.app.cli import main

sys.exit(main())
