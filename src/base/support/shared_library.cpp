#include "base/support/shared_library.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "base/support/error.hpp"
#include "base/support/files.hpp"

namespace bitlathe {

SharedLibrary::SharedLibrary(const std::string& name) : name_(name) {
  void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) throw system_error("{}", dlerror());
  handle_ = std::shared_ptr<void>(handle, dlclose);
}

// The loader takes a name that it has seen for the library that had it, and descriptors come round again. So each path
// spells a count in binary, with steps that lead nowhere.
SharedLibrary SharedLibrary::from_bytes(std::string_view bytes) {
  const Descriptor file(memfd_create("bitlathe kernel", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || !write_at(file.get(), 0, bytes) ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) != 0)
    throw system_error("cannot put a kernel in memory: {}", std::generic_category().message(errno));
  static std::atomic<std::uint64_t> loaded;
  std::string path = "/proc/self/fd/";
  for (std::uint64_t count = ++loaded; count != 0; count /= 2) path += count % 2 == 0 ? "./" : ".//";
  return SharedLibrary(path + std::to_string(file.get()));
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
