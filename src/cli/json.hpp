#pragma once

#include <nlohmann/json.hpp>

#include "cli/commands.hpp"

namespace bitlathe::cli {

using Json = nlohmann::ordered_json;

// A name cannot move the terminal's cursor.
inline std::string printable(const std::string& name) {
  const std::string quoted = Json(name).dump(-1, ' ', false, Json::error_handler_t::replace);
  return quoted.substr(1, quoted.size() - 2);
}

inline void print_json(const Json& value) { print(value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"); }

}  // namespace bitlathe::cli
