// SYCL has no interface for C, so the user's own compiler builds each kernel, and the few calls that a device needs.
#pragma once

#include <memory>
#include <string>

#include "runtime/device.hpp"

namespace bitlathe::sycl {

// The device that SYCL picks by default.
std::unique_ptr<Device> open();

// A shared library, by the compiler that BITLATHE_SYCL names.
std::string compile(const std::string& source);

}  // namespace bitlathe::sycl
