// The part of the CUDA driver's interface that is used, declared here so that the build needs no toolkit.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/support/shared_library.hpp"

namespace bitlathe::cuda {

using Handle = void*;  // a context, module, function, stream, event, graph or pool

// CUdevice_attribute
enum Attribute : std::uint8_t {
  multiprocessors = 16,
  memory_kilohertz = 36,
  memory_bus_bits = 37,
  l2_size = 38,
  major_version = 75,
  minor_version = 76,
  shared_limit = 97,
  has_virtual_memory = 102,
  has_memory_pools = 115
};

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_size;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  Handle function;
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_size;
  void** parameters;
  void** extra = nullptr;
};

struct PoolProperties {
  int allocation_type = 1;  // pinned
  int handle_types = 0;
  int location_type = 1;  // a device
  int device = 0;
  std::array<std::uint64_t, 9> reserved = {};
};

struct Location {
  int type = 1;  // a device
  int device = 0;
};

struct AllocationProperties {
  int allocation_type = 1;  // pinned
  int handle_types = 0;
  Location location;
  std::array<std::uint64_t, 2> reserved = {};
};

struct Access {
  Location location;
  int flags = 3;  // to read and write
};

struct alignas(128) EncodedMap {
  std::array<std::uint64_t, 16> opaque;
};

void check(int status, std::string_view call);

template <typename... Parameters>
using Function = CheckedFunction<check, Parameters...>;

struct Driver {
  SharedLibrary library{"libcuda.so.1"};

  Function<unsigned> init{library, "cuInit"};
  Function<int*> version{library, "cuDriverGetVersion"};
  Function<int, const char**> error_string{library, "cuGetErrorString"};
  Function<int*> device_count{library, "cuDeviceGetCount"};
  Function<int*, int> device{library, "cuDeviceGet"};
  Function<char*, int, int> device_name{library, "cuDeviceGetName"};
  Function<char*, int, int> bus_address{library, "cuDeviceGetPCIBusId"};
  Function<int*, int, int> device_attribute{library, "cuDeviceGetAttribute"};

  Function<Handle*, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Function<Handle> push_context{library, "cuCtxPushCurrent_v2"};
  Function<Handle*> pop_context{library, "cuCtxPopCurrent_v2"};

  Function<void**, std::size_t> allocate{library, "cuMemAlloc_v2"};
  Function<void*> free{library, "cuMemFree_v2"};
  Function<void**, std::size_t> allocate_pinned{library, "cuMemAllocHost_v2"};
  Function<void*> free_pinned{library, "cuMemFreeHost"};
  Function<Handle*, const PoolProperties*> create_pool{library, "cuMemPoolCreate"};
  Function<Handle, int, void*> set_pool_attribute{library, "cuMemPoolSetAttribute"};
  Function<void**, std::size_t, Handle, Handle> allocate_async{library, "cuMemAllocFromPoolAsync"};
  Function<void*, Handle> free_async{library, "cuMemFreeAsync"};
  Function<std::size_t*, std::size_t*> memory_sizes{library, "cuMemGetInfo_v2"};
  Function<void**, std::size_t, std::size_t, void*, unsigned long long> reserve{library, "cuMemAddressReserve"};
  Function<void*, std::size_t> free_addresses{library, "cuMemAddressFree"};
  Function<std::size_t*, const AllocationProperties*, int> granularity{library, "cuMemGetAllocationGranularity"};
  Function<std::uint64_t*, std::size_t, const AllocationProperties*, unsigned long long> create{library, "cuMemCreate"};
  Function<std::uint64_t> release{library, "cuMemRelease"};
  Function<void*, std::size_t, std::size_t, std::uint64_t, unsigned long long> map{library, "cuMemMap"};
  Function<void*, std::size_t> unmap{library, "cuMemUnmap"};
  Function<void*, std::size_t, const Access*, std::size_t> set_access{library, "cuMemSetAccess"};
  Function<void*, const void*, std::size_t, Handle> upload{library, "cuMemcpyHtoDAsync_v2"};
  Function<void*, const void*, std::size_t, Handle> download{library, "cuMemcpyDtoHAsync_v2"};
  Function<void*, const void*, std::size_t, Handle> copy{library, "cuMemcpyDtoDAsync_v2"};

  Function<Handle*, const void*> load_module{library, "cuModuleLoadData"};
  Function<Handle*, Handle, const char*> module_function{library, "cuModuleGetFunction"};
  Function<Handle, int, int> set_function_attribute{library, "cuFuncSetAttribute"};
  Function<const LaunchConfig*, Handle, void**, void**> launch{library, "cuLaunchKernelEx"};
  Function<EncodedMap*, int, unsigned, void*, const std::uint64_t*, const std::uint64_t*, const unsigned*,
           const unsigned*, int, int, int, int>
      encode_map{library, "cuTensorMapEncodeTiled"};

  Function<Handle*, unsigned> create_stream{library, "cuStreamCreate"};
  Function<Handle*, unsigned, int> create_ranked_stream{library, "cuStreamCreateWithPriority"};
  Function<Handle> query_stream{library, "cuStreamQuery"};
  Function<Handle, Handle, unsigned> await_event{library, "cuStreamWaitEvent"};
  Function<Handle> query_event{library, "cuEventQuery"};
  Function<Handle> finish_event{library, "cuEventSynchronize"};
  Function<Handle> destroy_stream{library, "cuStreamDestroy_v2"};
  Function<Handle> synchronize{library, "cuStreamSynchronize"};
  Function<Handle*, unsigned> create_event{library, "cuEventCreate"};
  Function<Handle> destroy_event{library, "cuEventDestroy_v2"};
  Function<Handle, Handle> record_event{library, "cuEventRecord"};
  Function<float*, Handle, Handle> elapsed{library, "cuEventElapsedTime"};

  Function<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Function<Handle, int*> is_capturing{library, "cuStreamIsCapturing"};
  Function<Handle, int*, unsigned long long*, Handle*, const Handle**, std::size_t*> describe_capture{
      library, "cuStreamGetCaptureInfo_v2"};
  Function<Handle*, void*, void (*)(void*), unsigned, unsigned> create_user_object{library, "cuUserObjectCreate"};
  Function<Handle, Handle, unsigned, unsigned> give_user_object{library, "cuGraphRetainUserObject"};
  Function<Handle, int> begin_capture{library, "cuStreamBeginCapture_v2"};
  Function<Handle, Handle*> end_capture{library, "cuStreamEndCapture"};
  Function<Handle> destroy_graph{library, "cuGraphDestroy"};
  Function<Handle*, Handle, unsigned long long> instantiate_graph{library, "cuGraphInstantiateWithFlags"};
  Function<Handle> destroy_instance{library, "cuGraphExecDestroy"};
  Function<Handle, Handle, const KernelNode*> update_node{library, "cuGraphExecKernelNodeSetParams"};
  Function<Handle, Handle> launch_graph{library, "cuGraphLaunch"};
};

// Throws with the reason if there is no driver.
const Driver& driver();
int device_count();
std::string driver_version();  // "13.0"

}  // namespace bitlathe::cuda
