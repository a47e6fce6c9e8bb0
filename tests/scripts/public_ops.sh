# For the scripts that look for each public op somewhere.
# shellcheck shell=bash

# The functions that these headers declare at the start of a line. Operators and the like are inline.
declared() { grep -hoP '^(?!inline|using|class|struct|enum|template|namespace)[\w:<>]+ \K\w+(?=\()' "$@" | sort -u; }
