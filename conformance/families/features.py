"""What the judge asks of every port, unless the port declines it. Free of torch."""

LEFT_PADDING = "left_padding"
RIGHT_PADDING = "right_padding"
PACKED_ROWS = "packed_rows"
POSITION_IDS = "position_ids"
LABELS = "labels"
TRAINER_LOSS = "trainer_loss"
AUXILIARY_LOSS = "auxiliary_loss"
GENERATION = "generation"
UNCACHED_GENERATION = "uncached_generation"
SINGLE_ROW_GENERATION = "single_row_generation"
BEAM_SEARCH = "beam_search"
SAMPLING_FILTERS = "sampling_filters"
DROPOUT = "dropout"
CLIPPING = "clipping"
BFLOAT16 = "bfloat16"
FLOAT64 = "float64"
UNEVEN_SPLITS = "uneven_splits"

FEATURES = (
    LEFT_PADDING,
    RIGHT_PADDING,
    PACKED_ROWS,
    POSITION_IDS,
    LABELS,
    TRAINER_LOSS,
    AUXILIARY_LOSS,
    GENERATION,
    UNCACHED_GENERATION,
    SINGLE_ROW_GENERATION,
    BEAM_SEARCH,
    SAMPLING_FILTERS,
    DROPOUT,
    CLIPPING,
    BFLOAT16,
    FLOAT64,
    UNEVEN_SPLITS,
)
# These need a keyword beside the tokens. Right padding doesn't: no real token attends to it.
NEED_KEYWORDS = frozenset({LEFT_PADDING, PACKED_ROWS, POSITION_IDS, LABELS, AUXILIARY_LOSS})
# The feature without which a batch, or a whole check, is left out.
OF_BATCH = {
    "left-padded": LEFT_PADDING,
    "right-padded": RIGHT_PADDING,
    "packed": PACKED_ROWS,
    "far": POSITION_IDS,
}
OF_CHECK = {"generation": GENERATION, "sampling": GENERATION, "dropout": DROPOUT, "precision": BFLOAT16}
