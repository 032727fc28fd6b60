#include "support/environment.hpp"

#include <cstdlib>
#include <iostream>

#include "support/text.hpp"

namespace bitlathe {
namespace {

std::filesystem::path current_folder() noexcept {
  std::error_code gone;
  return std::filesystem::current_path(gone);
}

const std::filesystem::path first_folder = current_folder();

std::string log_setting() { return normalized(environment("BITLATHE_LOG").value_or("0")); }

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::filesystem::path anchored(const std::filesystem::path& path) { return first_folder / path; }

bool logging() { return log_setting() != "0"; }

void log(std::string_view message) {
  if (logging()) std::cerr << text("bitlathe: {}\n", message);
}

void warn(std::string_view message) { std::cerr << text("bitlathe: warning: {}\n", message); }

bool logging_ir() { return log_setting() == "ir"; }

}  // namespace bitlathe
