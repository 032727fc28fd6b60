#include "support/environment.hpp"

#include <cstdlib>
#include <iostream>

#include "support/text.hpp"

namespace bitlathe {
namespace {

std::string log_setting() { return normalized(environment("BITLATHE_LOG").value_or("0")); }

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool logging() { return log_setting() != "0"; }

void log(std::string_view message) {
  if (logging()) std::cerr << text("bitlathe: {}\n", message);
}

void warn(std::string_view message) { std::cerr << text("bitlathe: warning: {}\n", message); }

bool logging_ir() { return log_setting() == "ir"; }

}  // namespace bitlathe
