#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "runtime/device.hpp"

namespace bitlathe {

// Results by the function that gave them and its arguments. Threads may share it.
class Memo {
 public:
  template <typename Function, typename... Arguments, typename Make>
  auto get(Function* function, const std::tuple<Arguments...>& arguments, const Make& make) {
    using Table = std::map<std::pair<std::uintptr_t, std::tuple<Arguments...>>, decltype(make())>;
    static char type_of_table = 0;
    const typename Table::key_type key{reinterpret_cast<std::uintptr_t>(function), arguments};
    std::unique_lock lock = lock_registries();
    std::shared_ptr<void>& place = tables_[&type_of_table];
    if (!place) place = std::make_shared<Table>();
    Table& table = *static_cast<Table*>(place.get());
    if (const auto found = table.find(key); found != table.end()) return found->second;
    lock.unlock();  // threads may compile side by side
    const auto made = make();
    lock.lock();
    return table.try_emplace(key, made).first->second;
  }

 private:
  std::map<const void*, std::shared_ptr<void>> tables_;
};

}  // namespace bitlathe
