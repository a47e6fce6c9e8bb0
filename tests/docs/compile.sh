#!/usr/bin/env bash
# Compiles every C++ block of the manual. Takes the compiler. A block with no main of its own becomes
# the body of a function, which sees the names in given.hpp.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
cd "$here/../.."
{
  echo '#include "given.hpp"'
  awk '/^```cpp$/ { inside = 1; block = ""; start = FNR + 1; next }
       inside && /^```$/ {
         inside = 0; whole = block ~ /int main/; ++count
         if (!whole) printf "void block%d() {\n", count
         printf "#line %d \"%s\"\n%s%s", start, FILENAME, block, whole ? "" : "}\n" }
       inside { block = block $0 "\n" }
       END { if (count == 0) print "#error no blocks were found" }' README.md docs/*.md
} | "$1" -std=c++20 -fsyntax-only -Iinclude -I"$here" -x c++ -
