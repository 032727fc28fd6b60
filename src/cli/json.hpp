#pragma once

#include <nlohmann/json.hpp>

#include "cli/commands.hpp"

namespace bitlathe::cli {

using Json = nlohmann::ordered_json;

inline void print_json(const Json& value) { print(value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"); }

}  // namespace bitlathe::cli
