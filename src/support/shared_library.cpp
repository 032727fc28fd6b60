#include "support/shared_library.hpp"

#include <dlfcn.h>

#include "support/error.hpp"
#include "support/files.hpp"

namespace bitlathe {

SharedLibrary::SharedLibrary(const std::string& name) : name_(name) {
  void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) throw system_error("{}", dlerror());
  handle_ = std::shared_ptr<void>(handle, dlclose);
}

SharedLibrary SharedLibrary::from_bytes(std::string_view bytes) {
  const TemporaryFolder folder;
  write_file_atomically(folder.path() / "kernel.so", bytes);
  return SharedLibrary(folder.path() / "kernel.so");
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
