// The part of HIP's interface that is used, as ROCm 6 and 7 have it.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "base/support/shared_library.hpp"

namespace bitlathe::hip {

using Handle = void*;  // a module, function or stream

// hipDeviceProp_tR0600
struct alignas(8) Properties {
  std::array<char, 256> name;
  std::array<std::byte, 132> after_name;
  int processors;
  std::array<std::byte, 224> after_processors;
  int cache_size;
  std::array<std::byte, 540> after_cache_size;
  std::array<char, 256> architecture;  // "gfx90a:sramecc+:xnack-"
  std::array<std::byte, 56> after_architecture;
};

// Such as "libhiprtc", where the loader looks or under ROCM_PATH. Throws if it is nowhere.
SharedLibrary rocm_library(std::string_view stem);

void check_call(int status, std::string_view call);

template <typename... Parameters>
using Function = CheckedFunction<check_call, Parameters...>;

struct Runtime {
  SharedLibrary library = rocm_library("libamdhip64");

  Function<int*> device_count{library, "hipGetDeviceCount"};
  Function<Properties*, int> properties{library, "hipGetDevicePropertiesR0600"};
  Function<int*> get_device{library, "hipGetDevice"};
  Function<int> set_device{library, "hipSetDevice"};

  Function<void**, std::size_t> allocate{library, "hipMalloc"};
  Function<void*> free{library, "hipFree"};
  Function<void**, std::size_t, Handle> allocate_async{library, "hipMallocAsync"};
  Function<void*, Handle> free_async{library, "hipFreeAsync"};
  Function<void*, const void*, std::size_t, int, Handle> copy{library, "hipMemcpyAsync"};
  Function<Handle> synchronize{library, "hipStreamSynchronize"};
  Function<Handle, int*> is_capturing{library, "hipStreamIsCapturing"};

  Function<Handle*, const void*> load_module{library, "hipModuleLoadData"};
  Function<Handle*, Handle, const char*> module_function{library, "hipModuleGetFunction"};
  Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**> launch{
      library, "hipModuleLaunchKernel"};
};

// Throws with the reason if there is none.
const Runtime& runtime();
int device_count();

}  // namespace bitlathe::hip
