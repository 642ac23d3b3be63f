"""Defaults and resource limits. docs/pacs-admin.md lists them."""

DEFAULT_AE_TITLE = "COVIDSEV"
LOOPBACK_ADDRESS = "127.0.0.1"
IDLE_TIMEOUT_SECONDS = 60.0
QUIET_SECONDS = 10.0
RETENTION_DAYS = 7.0
INBOX_QUOTA_GB = 50.0
MIN_FREE_BYTES = 500 * 10**6  # reserved on the disk, so that results can still be written
MAX_CONNECTIONS = 32
MAX_PDU_BYTES = 2**20
MAX_OBJECT_BYTES = 2**30
MAX_RESPONSE_BYTES = 2**26
MAX_STUDIES = 2000  # per search
MAX_IMAGES = 20_000  # per fetched series
