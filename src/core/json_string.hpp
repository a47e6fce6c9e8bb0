// Users' text inside JSON.
#pragma once

#include <string>

namespace troupe::detail {

/// Quoted and escaped. What is not UTF-8 becomes the replacement character.
std::string json_string(const std::string& text);

}  // namespace troupe::detail
