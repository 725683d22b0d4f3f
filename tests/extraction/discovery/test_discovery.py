# FORWARD: use tests.extraction.test_discovered.FAMILIES and tests.small_net.{TOKENS,Net}
from tests.extraction.test_discovered import FAMILIES as FAMILIES
from tests.small_net import TOKENS as TOKENS
from tests.small_net import Net as Net
