"""Sets the limits on the size of one request. `docs/memory.md` lists them."""

PROMPT_BYTES = 2**24
PROMPT_TOKENS = 2**24  # Counted before any truncation.
PICTURES = 999  # Of one prompt, unless `limit_mm_per_prompt` says otherwise.
PICTURE_BYTES = 2**28
PICTURE_PIXELS = 89_478_485  # Beyond this, Pillow suspects a decompression bomb.
PICTURE_RATIO = 200  # Of the longer side to the shorter.
SAMPLES = 16384
BEAMS = 1024
PHRASE_CHARACTERS = 4096  # The length of one stop string or bad word.
STEERING_ROWS = 256  # The distinct vectors of one request, with their scales and modes.
STEERING_A_LAYER = 16
ATTENTION_WEIGHTS = 2**30  # In the patterns of one prompt.
SERVER_BODY_BYTES = 2**24  # This and the next are defaults.
SERVER_PENDING = 4096
SERVER_BYTES_A_VALUE = 32  # A body may have one JSON value for so many bytes of its limit.
SERVER_PROMPT_SCORES = 2**20  # In one reply, as is the next.
SERVER_ROUTED_EXPERTS = 2**28
BATCH_LINE_CHARACTERS = 2**25
BATCH_ARRAY_CHARACTERS = 2**30  # A JSON array is read whole.

# The most entries in each list of `SamplingParams`. Some must be able to hold a whole vocabulary.
ENTRIES = {
    "stop": 1024,
    "bad_words": 65536,
    "stop_token_ids": 2**20,
    "allowed_token_ids": 2**20,
    "logit_bias": 2**20,
    "logprob_token_ids": 2048,
    "logits_processors": 64,
    "steering_vectors": 1024,
    "positions": 4096,
    "hidden_states": 1024,
    "prompt_hidden_states": 1024,
    "prompt_attentions": 1024,
    "prompt_positions": 4096,
    "labels": 4096,
}
