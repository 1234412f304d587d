"""Limits on what a node accepts from a peer. Each maximum is well above real use."""

MEBIBYTE = 1 << 20

MAX_LABELS = 1000
MAX_LABEL_LENGTH = 128  # characters
MAX_COLUMNS = 4096
MAX_SAMPLES_PER_LABEL = 100_000_000  # on one node

MAX_MODEL_BYTES = 512 * MEBIBYTE  # five times the largest default trunk
MAX_GRAPH_BYTES = 4 * MEBIBYTE  # without weights
MAX_GRAPH_NODES = 10_000
MAX_FEATURES = 65_536  # the width of a trunk's output
MAX_SAMPLE_VALUES = 1024 * 1024 * 3  # in one decoded sample

MAX_MESSAGE_BYTES = MEBIBYTE  # one JSON message; a manifest of the largest model takes a fifth
SHARD_BYTES = MEBIBYTE // 4  # an interrupted transfer loses at most this much
CHUNK_BYTES = MEBIBYTE // 16  # payloads are sent in chunks, so that heartbeats can interleave

# For privacy, no summary or gradient is computed from fewer samples than these.
MIN_SHARED_SAMPLES = 10
MIN_BATCH_SIZE = 16

# Work per request.
MAX_BATCH_SIZE = 1024
MAX_EPOCHS = 100
MAX_STEPS = 100_000

MAX_SESSIONS = 8
MAX_ORIGINS = 2000  # nodes whose announcements a node keeps
MAX_RELAYED_TRUNKS = 4
MAX_HOSTS = 16  # addresses that a node announces for itself
MAX_MESSAGES_PER_SECOND = 5000  # on one connection; joint steps on a fast link need hundreds
MIN_BYTES_PER_SECOND = 2000  # half the throughput of the slowest Bluetooth link

# A read timeout is the time without a frame after which the peer counts as disconnected.
SESSION_HEARTBEAT_SECONDS = 2.0
SESSION_READ_TIMEOUT_SECONDS = 8.0
PRESENCE_HEARTBEAT_SECONDS = 5.0  # longer, because every pair of nodes exchanges these all day
PRESENCE_READ_TIMEOUT_SECONDS = 12.0
# One frame can take half of this, and the link layer detects a lost connection by itself.
BLUETOOTH_READ_TIMEOUT_SECONDS = 60.0

SESSION_LEASE_SECONDS = 20.0  # an older session yields to a waiting learner, between requests
MAX_IDLE_SECONDS = 120.0  # between requests; a learner waits this long for its other neighbours
MAX_SESSION_SECONDS = 6 * 3600.0
