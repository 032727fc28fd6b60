#include "support/shared_library.hpp"

#include <dlfcn.h>

#include "support/error.hpp"

namespace bitlathe {

SharedLibrary::SharedLibrary(const std::string& name) : name_(name) {
  void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) throw system_error("{}", dlerror());
  handle_ = std::shared_ptr<void>(handle, dlclose);
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_.get(), name);
  if (address == nullptr) throw system_error("{} has no function {}: it is too old", name_, name);
  return address;
}

std::string binary_holding(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 ? info.dli_fname : "";
}

}  // namespace bitlathe
