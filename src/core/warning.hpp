// Telling the user of something that is no error, but is probably not what they meant.
#pragma once

#include <cstdio>
#include <string>

namespace troupe::detail {

inline void print_warning(const std::string& text) {
  static_cast<void>(std::fprintf(stderr, "troupe: warning: %s\n", text.c_str()));
}

}  // namespace troupe::detail
