"""The words that an environment flag accepts, in lower case. The core's `environment_flag` takes the same."""

FLAG_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}
