#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace bitlathe {

enum class ErrorKind : std::uint8_t {
  value,       // a wrong shape, name or number
  type,        // a wrong dtype or kind of object
  system,      // a file, a driver, a device or its memory
  compile,     // a mistake in a kernel's source
  simulation,  // a fault that the simulator found in a running kernel
};

// What every bitlathe function throws. The message quotes the values at fault.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(whole(message)), kind_(kind) {}
  [[nodiscard]] ErrorKind kind() const { return kind_; }

 private:
  // A null character, as a damaged file's name for something may have, would end `what()`.
  static std::string whole(std::string message) {
    std::replace(message.begin(), message.end(), '\0', '?');
    return message;
  }

  ErrorKind kind_;
};

}  // namespace bitlathe
