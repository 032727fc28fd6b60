#include "base/support/environment.hpp"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "base/support/error.hpp"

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

std::optional<std::string> security_setting(const char* name) {
  if (std::getenv(name) != nullptr && !environment(name))
    throw value_error("{} is set but empty; give it a path, or unset it", name);
  return environment(name);
}

std::string with_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::string user = path.substr(1, path.find('/') - 1);
  std::optional<std::string> home = user.empty() ? environment("HOME") : std::nullopt;
  if (const passwd* entry = home ? nullptr : user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str()))
    home = entry->pw_dir;
  return home ? *home + path.substr(1 + user.size()) : path;
}

std::filesystem::path anchored(const std::filesystem::path& path) { return first_folder / with_home(path); }

bool logging() { return log_setting() != "0"; }

void log(std::string_view message) {
  if (logging()) std::cerr << text("bitlathe: {}\n", message);
}

void warn(std::string_view message) { std::cerr << text("bitlathe: warning: {}\n", message); }

bool logging_ir() { return log_setting() == "ir"; }

}  // namespace bitlathe
