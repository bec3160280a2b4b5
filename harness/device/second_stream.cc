#include "second_stream.h"

#include <array>
#include <set>
#include <tuple>
#include <utility>

#include "memory.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"
#include "streams.h"

namespace {

using phi::DataType;
using phi::DenseTensor;
using Context = phi::CustomContext;
using Tensors = std::vector<const DenseTensor*>;

C_Stream StreamOf(const Context& context) { return static_cast<C_Stream>(context.stream()); }

// Paddle takes kernels as plain function pointers, so each wrapper is a function of its own, which
// finds its kernel by its number.
struct Wrapped {
  std::string name;
  void* function;
};

template <class Wrapper, size_t... Numbers>
void* Wrap(Wrapped wrapped, std::index_sequence<Numbers...>) {
  static const std::array functions = {reinterpret_cast<void*>(Wrapper::template Call<Numbers>)...};
  Wrapper::kernels.push_back(wrapped);
  return functions.at(Wrapper::kernels.size() - 1);
}

// A queued op's arguments

// Like a GPU's kernel, a queued op has only addresses, and keeps no memory alive.
using Address = std::shared_ptr<DenseTensor>;
Address Unowned(const DenseTensor& tensor) {
  char* start = static_cast<char*>(const_cast<void*>(tensor.data())) - tensor.meta().offset;
  auto memory = std::make_shared<phi::Allocation>(start, tensor.capacity(), phi::CPUPlace());
  // Paddle 2.6's class has a oneDNN member that its header hides from us.
  return Address(new (operator new(4096)) DenseTensor(memory, tensor.meta()), [](DenseTensor* one) {
    one->~DenseTensor(), operator delete(one);
  });
}

template <class Argument>
struct Saved {
  std::decay_t<Argument> value;
  Saved(const Context&, Argument given) : value(given) {}
  Argument get() { return value; }
};

template <>
struct Saved<const DenseTensor&> {
  Address value;
  Saved(const Context&, const DenseTensor& input) : value(Unowned(input)) {}
  const DenseTensor& get() { return *value; }
};

template <>
struct Saved<DenseTensor*> {
  Address value;
  Saved(const Context& context, DenseTensor* output) {
    context.Alloc(output, output->dtype());
    value = Unowned(*output);
  }
  DenseTensor* get() { return value.get(); }
};

template <>
struct Saved<const Tensors&> {
  std::vector<Address> values;
  Saved(const Context&, const Tensors& inputs) {
    for (auto* input : inputs) values.push_back(Unowned(*input));
  }
  Tensors get() {
    Tensors inputs;
    for (auto& value : values) inputs.push_back(value.get());
    return inputs;
  }
};

template <class... Arguments>
struct Queued {
  static inline std::vector<Wrapped> kernels;

  template <size_t Number>
  static void Call(const Context& context, Arguments... arguments) {
    Run(kernels[Number].function, context, arguments...);
  }

  [[gnu::noinline]] static void Run(void* function, const Context& context, Arguments... arguments) {
    auto kernel = reinterpret_cast<void (*)(const phi::DeviceContext&, Arguments...)>(function);
    PoisonNewTensors(context);
    if (IsDefault(StreamOf(context))) return kernel(context, arguments...);
    std::tuple<Saved<Arguments>...> saved{Saved<Arguments>(context, arguments)...};
    Enqueue(StreamOf(context), [=]() mutable {
      // The CPU's context, so that the kernel's own temporaries take none of the device's memory.
      auto& cpu = *phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
      std::apply([&](auto&... each) { kernel(cpu, each.get()...); }, saved);
    });
  }
};

template <class... Arguments>
void* Queue(Wrapped wrapped) {
  return Wrap<Queued<Arguments..., DenseTensor*>>(wrapped, std::make_index_sequence<48>());
}

// All other ops

// Paddle's own collectives on lists split their result on the communicator's stream.
bool IsSplit(const std::string& name) { return name == "split" || name == "split_with_num"; }

struct Refused {
  static inline std::vector<Wrapped> kernels;
  static constexpr size_t kStackBytes = 512;

  // The built-ins pass on arguments of any type.
  template <size_t Number>
  static void Call(const Context& context) {
    void* arguments = __builtin_apply_args();
    __builtin_apply(Checked(context, Number), arguments, kStackBytes);
  }

  [[gnu::noinline]] static auto Checked(const Context& context, size_t number) -> void (*)(...) {
    if (IsSplit(kernels[number].name)) {
      Finish(StreamOf(context));
    } else if (!IsDefault(StreamOf(context))) {
      PADDLE_THROW(phi::errors::PreconditionNotMet("%s ran off the default stream", kernels[number].name));
    }
    return reinterpret_cast<void (*)(...)>(kernels[number].function);
  }
};

bool IsWatched(const std::string& name, const phi::KernelKey& key) {
  // These compute nothing. Their copies go through the device's streams.
  static const std::set<std::string> only_copy = {"assign", "empty", "empty_like", "reshape"};
  static const std::set<DataType> dtypes = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16,
                                            DataType::UINT8, DataType::BOOL};
  bool is_view = key.layout() == phi::DataLayout::STRIDED;
  bool is_backward = name.find("_grad") != std::string::npos;
  return (dtypes.count(key.dtype()) || IsSplit(name)) && !is_view && !is_backward && !only_copy.count(name);
}

}  // namespace

void* StreamAware(const std::string& name, const phi::KernelKey& key, const phi::Kernel& kernel, void* function) {
  using Input = const DenseTensor&;
  using Number = const phi::Scalar&;
  using Numbers = const phi::IntArray&;
  Wrapped wrapped{name, function};
  if (name == "full") return Queue<Numbers, Number, DataType>(wrapped);
  if (name == "cast") return Queue<Input, DataType>(wrapped);
  if (name == "concat") return Queue<const Tensors&, Number>(wrapped);
  if (name == "add" || name == "subtract" || name == "multiply") return Queue<Input, Input>(wrapped);
  if (name == "sum") return Queue<Input, Numbers, DataType, bool>(wrapped);
  if (name == "scale") {
    bool is_paddle_2 = kernel.args_def().attribute_defs()[1].type_index == phi::AttributeType::FLOAT32;
    return is_paddle_2 ? Queue<Input, Number, float, bool>(wrapped) : Queue<Input, Number, Number, bool>(wrapped);
  }
  return IsWatched(name, key) ? Wrap<Refused>(wrapped, std::make_index_sequence<1600>()) : function;
}
