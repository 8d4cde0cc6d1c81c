"""Input limits, each set above real usage. `docs/operations.md` lists them."""

MAX_IMAGE_BYTES = 256 * 2**20
MAX_PIXELS = 256_000_000
MAX_XML_BYTES = 32 * 2**20
MAX_LABEL_LENGTH = 256
MAX_ID_LENGTH = 1_024

MAX_UPLOAD_BYTES = MAX_IMAGE_BYTES + 2 * 2**20
"""One image and the multipart form around it."""
MAX_BATCH_FILES = 64
MAX_BATCH_BYTES = 2**30
MAX_JSON_BYTES = 2 * 2**20
MAX_BASE64_BODY_BYTES = 128 * 2**20
"""A JSON body with images. Unlike a form, it is parsed in memory."""
MAX_LABELS_PER_REQUEST = 1_000
MAX_PAGE_SIZE = 1_000
MAX_IDS_PER_REQUEST = 100_000
MAX_FEEDBACK_BYTES = 32 * 2**20
MAX_FEEDBACK_PAIRS = 1_000_000
"""The number of ids times the number of labels in one edit. It bounds how long an edit blocks other writers."""
MAX_TERMS = 50_000
MAX_TERM_DEPTH = 32
MAX_TERM_PARENTS = 32
MAX_TERM_SYNONYMS = 1_000
MAX_DESCRIPTION_LENGTH = 10_000
MAX_GROUPS = 256
MAX_VOCABULARY_BYTES = 32 * 2**20
MAX_FILTER_TAGS = 32
MAX_FACET_VALUES = 10_000
