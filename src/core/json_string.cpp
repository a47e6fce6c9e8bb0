// The JSON library takes long to compile, so it stays behind this.
#include "core/json_string.hpp"

#include <nlohmann/json.hpp>

namespace troupe::detail {

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace troupe::detail
