#pragma once

#include <utility>

#include "base/support/text.hpp"
#include "bitlathe/error.hpp"

namespace bitlathe {

template <typename... Arguments>
Error value_error(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  return {ErrorKind::value, text(pattern, std::forward<Arguments>(arguments)...)};
}

template <typename... Arguments>
Error type_error(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  return {ErrorKind::type, text(pattern, std::forward<Arguments>(arguments)...)};
}

template <typename... Arguments>
Error system_error(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  return {ErrorKind::system, text(pattern, std::forward<Arguments>(arguments)...)};
}

}  // namespace bitlathe
