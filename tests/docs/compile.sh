#!/usr/bin/env bash
# Compiles every C++ block of the manual. Takes the compiler and the library, which must export all
# that they call. A block with no main of its own becomes the body of a function, which sees the
# names in given.hpp.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
cd "$here/../.."
object=$(mktemp)
trap 'rm -f "$object"' EXIT
{
  echo '#include "given.hpp"'
  awk '/^```cpp$/ { inside = 1; block = ""; start = FNR + 1; next }
       inside && /^```$/ {
         inside = 0; whole = block ~ /int main/; ++count
         if (!whole) printf "void block%d() {\n", count
         printf "#line %d \"%s\"\n%s%s", start, FILENAME, block, whole ? "" : "}\n" }
       inside { block = block $0 "\n" }
       END { if (count == 0) print "#error no blocks were found" }' README.md docs/*.md
} | "$1" -std=c++20 -c -o "$object" -Iinclude -I"$here" -x c++ -

called=$(nm --undefined-only --just-symbols "$object" | grep -E '^_ZNK?6troupe')
if grep -vxFf <(nm --dynamic --defined-only --just-symbols "$2") <<<"$called"; then
  echo "The library does not export these; see src/exports.map"
  exit 1
fi
