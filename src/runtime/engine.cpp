#include "runtime/engine.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include <thread>
#include "base/support/error.hpp"
#include "runtime/backends/cpu/cgroup.hpp"

namespace bitlathe {

Buffer Engine::allocate(std::int64_t size) {
  constexpr std::int64_t huge_page = 2 << 20;
  void* memory = nullptr;
  if (posix_memalign(&memory, size < huge_page ? 256 : huge_page, std::max<std::int64_t>(size, 1)) != 0) {
    throw system_error("{} has no room for {} bytes", label, size);
  }
  if (size >= huge_page) madvise(memory, size, MADV_HUGEPAGE);
  return {memory, std::free};
}

std::int64_t Engine::free_memory() { return cpu::available_memory(); }

void Engine::wait_for(const Mark& mark) {
  while (!has_passed(mark)) std::this_thread::yield();
}

void Engine::upload(void* to, const void* from, std::int64_t size, Stream /*stream*/) {
  if (size > 0) std::memcpy(to, from, size);
}

double Engine::time(const std::function<void(Stream)>& enqueue) {
  const auto start = Clock::now();
  enqueue(nullptr);
  synchronize(nullptr);
  return Seconds(Clock::now() - start).count();
}

}  // namespace bitlathe
