"""The tag by which a router finds the replica that stores a response.

Every reply has it as a header, and the ids of responses and of their items begin with it.
"""

import secrets

HEADER = "X-Replica"
TAG = secrets.token_hex(4)  # It lasts as long as the stored responses do.
