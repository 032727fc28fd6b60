// OpenCL's loader, opened at first use.
#pragma once

#define CL_TARGET_OPENCL_VERSION 210
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/support/fork.hpp"
#include "base/support/shared_library.hpp"
#include "compiler/ir/target.hpp"

namespace bitlathe::opencl {

template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

void check_status(cl_int status, std::string_view call);

// Calling it throws if it fails. One that makes an object is called without its last argument, the status.
template <typename Signature>
class Entry {
 public:
  Entry(const SharedLibrary& library, const char* name) : name_(name) { library.bind(unchecked, name); }

  template <typename... Arguments>
  void operator()(Arguments... arguments) const {
    check_status(unchecked(arguments...), name_);
  }

  template <typename Release, typename... Arguments>
  [[nodiscard]] auto make(const Release& release, Arguments... arguments) const {
    cl_int status = 0;
    auto* object = unchecked(arguments..., &status);
    check_status(status, name_);
    return Owned<decltype(object)>(object, [function = release.unchecked, process = Process()](auto* handle) {
      if (process.is_current()) function(handle);
    });
  }

  // Asks for a size, and then for that many items.
  template <typename Item, typename... Arguments>
  [[nodiscard]] std::vector<Item> list(Arguments... arguments) const {
    std::size_t size = 0;
    (*this)(arguments..., 0, nullptr, &size);
    std::vector<Item> items(size / sizeof(Item));
    (*this)(arguments..., size, items.data(), nullptr);
    return items;
  }

  template <typename... Arguments>
  [[nodiscard]] std::string words(Arguments... arguments) const {
    const std::vector<char> letters = list<char>(arguments...);
    return letters.empty() ? "" : letters.data();
  }

  Signature* unchecked = nullptr;

 private:
  const char* name_;
};

struct Loader {
  SharedLibrary library{"libOpenCL.so.1"};
  Process process;

  Entry<decltype(clGetPlatformIDs)> platforms{library, "clGetPlatformIDs"};
  Entry<decltype(clGetDeviceIDs)> devices{library, "clGetDeviceIDs"};
  Entry<decltype(clGetDeviceInfo)> device_info{library, "clGetDeviceInfo"};
  Entry<decltype(clCreateContext)> create_context{library, "clCreateContext"};
  Entry<decltype(clReleaseContext)> release_context{library, "clReleaseContext"};
  Entry<decltype(clCreateCommandQueue)> create_queue{library, "clCreateCommandQueue"};
  Entry<decltype(clReleaseCommandQueue)> release_queue{library, "clReleaseCommandQueue"};
  Entry<decltype(clFinish)> finish{library, "clFinish"};

  Entry<decltype(clCreateBuffer)> create_buffer{library, "clCreateBuffer"};
  Entry<decltype(clReleaseMemObject)> release_buffer{library, "clReleaseMemObject"};
  Entry<decltype(clEnqueueWriteBuffer)> write{library, "clEnqueueWriteBuffer"};
  Entry<decltype(clEnqueueReadBuffer)> read{library, "clEnqueueReadBuffer"};
  Entry<decltype(clEnqueueCopyBuffer)> copy{library, "clEnqueueCopyBuffer"};

  Entry<decltype(clCreateProgramWithSource)> from_source{library, "clCreateProgramWithSource"};
  Entry<decltype(clCreateProgramWithIL)> from_module{library, "clCreateProgramWithIL"};
  Entry<decltype(clCreateProgramWithBinary)> from_binary{library, "clCreateProgramWithBinary"};
  Entry<decltype(clBuildProgram)> build{library, "clBuildProgram"};
  Entry<decltype(clGetProgramInfo)> program_info{library, "clGetProgramInfo"};
  Entry<decltype(clGetProgramBuildInfo)> build_info{library, "clGetProgramBuildInfo"};
  Entry<decltype(clReleaseProgram)> release_program{library, "clReleaseProgram"};
  Entry<decltype(clCreateKernel)> create_kernel{library, "clCreateKernel"};
  Entry<decltype(clReleaseKernel)> release_kernel{library, "clReleaseKernel"};
  Entry<decltype(clSetKernelArg)> set_argument{library, "clSetKernelArg"};
  Entry<decltype(clEnqueueNDRangeKernel)> launch{library, "clEnqueueNDRangeKernel"};
};

// Throws in a child that was forked after its first use, as a driver's threads are gone there.
const Loader& loader();

// GPUs come first.
const std::vector<cl_device_id>& all_devices();

// What suits the device, or what BITLATHE_TARGET asks for.
Target target_of(cl_device_id device);

template <typename Value>
Value fact_of(cl_device_id device, cl_device_info which) {
  return loader().device_info.list<Value>(device, which).at(0);
}

}  // namespace bitlathe::opencl
