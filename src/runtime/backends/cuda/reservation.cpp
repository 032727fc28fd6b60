#include "runtime/backends/cuda/reservation.hpp"

#include "base/support/integers.hpp"
#include "runtime/backends/cuda/context.hpp"

namespace bitlathe::cuda {

Reservation::Reservation(Handle context, int device, std::int64_t size)
    : context_(context), properties_{.location = {.device = device}} {
  const Entered entered(context_);
  std::size_t unit = 0;
  driver().granularity(&unit, &properties_, 0);
  unit_ = static_cast<std::int64_t>(unit);
  size_ = round_up(size, unit_);
  driver().reserve(&address_, size_, 0, nullptr, 0);
}

Reservation::~Reservation() {
  const Entered entered(context_);
  for (std::size_t i = 1; i < ends_.size(); ++i) driver().unmap.unchecked(at(ends_[i - 1]), ends_[i] - ends_[i - 1]);
  driver().free_addresses.unchecked(address_, size_);
}

int Reservation::commit(std::int64_t first_bytes) {
  const std::int64_t size = round_up(first_bytes, unit_) - ends_.back();
  if (size <= 0) return 0;
  const Entered entered(context_);
  void* const start = at(ends_.back());
  std::uint64_t memory = 0;
  if (const int status = driver().create.unchecked(&memory, size, &properties_, 0); status != 0) return status;
  int status = driver().map.unchecked(start, size, 0, memory, 0);
  driver().release.unchecked(memory);  // the mapping keeps it
  if (status != 0) return status;
  const Access access{properties_.location};
  status = driver().set_access.unchecked(start, size, &access, 1);
  status == 0 ? ends_.push_back(ends_.back() + size) : static_cast<void>(driver().unmap.unchecked(start, size));
  return status;
}

}  // namespace bitlathe::cuda
