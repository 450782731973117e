// Serves ExecuTorch's C++ Module on stdin and stdout, with the options of its Android and Apple builds.
// runner.py is the other end. Numbers are little-endian int64, and a text or a buffer follows its length.
#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/extension/threadpool/threadpool_guard.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>

#include <malloc.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>

using namespace executorch::extension;
using namespace executorch::runtime;
namespace aten = executorch::aten;

namespace {

enum Command { kLoad, kCall, kDrop, kHeap };
enum Loader { kFile, kMmap, kBuffer };
enum Kind { kNone, kTensor, kInt, kDouble, kBool, kString };

constexpr int kGlobalWorkspace = 2;
constexpr size_t kAlignment = 128;
constexpr size_t kOverread = 128;  // XNNPACK's kernels read past the end of a tensor.

void get(void* to, size_t size) {
  if (std::fread(to, 1, size, stdin) != size) std::_Exit(0);
}

template <typename T = int64_t>
T get() {
  T value;
  get(&value, sizeof value);
  return value;
}

std::string get_text() {
  std::string text(get(), '\0');
  get(text.data(), text.size());
  return text;
}

void put(int64_t value) { std::fwrite(&value, sizeof value, 1, stdout); }

void put(Error status) { put(static_cast<int64_t>(status)); }

void put_buffer(const void* from, size_t size) {
  put(size);
  std::fwrite(from, 1, size, stdout);
}

void put_tensor(const aten::Tensor& tensor) {
  put(static_cast<int64_t>(tensor.scalar_type()));
  put(tensor.dim());
  for (const auto size : tensor.sizes()) put(size);
  for (const auto axis : tensor.dim_order()) put(axis);
  put_buffer(tensor.const_data_ptr(), tensor.nbytes());
}

void put_value(const EValue& value) {
  if (value.isTensor()) {
    put(kTensor);
    put_tensor(value.toTensor());
  } else if (value.isInt()) {
    put(kInt);
    put(value.toInt());
  } else if (value.isDouble()) {
    const double number = value.toDouble();
    put(kDouble);
    std::fwrite(&number, sizeof number, 1, stdout);
  } else if (value.isBool()) {
    put(kBool);
    put(value.toBool());
  } else if (value.isString()) {
    put(kString);
    put_buffer(value.toString().data(), value.toString().size());
  } else {
    put(kNone);
  }
}

void put_values(const std::vector<EValue>& values) {
  put(values.size());
  for (const auto& value : values) put_value(value);
}

// Owns memory that a method may point into.
class Memory {
 public:
  char* allocate(size_t size) {
    void* start = std::aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment + kOverread);
    return blocks_.emplace_back(static_cast<char*>(start), std::free).get();
  }

 private:
  std::vector<std::unique_ptr<char, decltype(&std::free)>> blocks_;
};

class LoadedProgram {
 public:
  Error load() {
    const auto loader = get();
    const auto path = get_text();
    const auto weights = get_text();
    auto method_allocator = get_allocator();
    auto temp_allocator = get_allocator();
    constexpr bool kShareArenas = true;
    if (loader == kBuffer) {
      module_ = std::make_unique<Module>(
          in_buffer(path), std::move(method_allocator), std::move(temp_allocator), nullptr, in_buffer(weights),
          kShareArenas);
    } else {
      const auto mode = loader == kMmap ? Module::LoadMode::Mmap : Module::LoadMode::File;
      const auto data_files = weights.empty() ? std::vector<std::string>{} : std::vector{weights};
      module_ = std::make_unique<Module>(
          path, data_files, mode, nullptr, std::move(method_allocator), std::move(temp_allocator), kShareArenas);
    }
    const auto names = module_->method_names();
    if (!names.ok()) return names.error();
    for (const auto& name : *names) {  // Loading a method resets shared state, so all come before any call.
      if (const auto error = module_->load_method(name); error != Error::Ok) return error;
    }
    return Error::Ok;
  }

  // Answers with the status, then the outputs, then the inputs as the call left them.
  void call() {
    const auto method = get_text();
    std::vector<EValue> inputs(get());
    of_call_ = {};
    tensors_.clear();
    for (auto& input : inputs) input = get_value();
    if (const auto error = provide_outputs(method); error != Error::Ok) return put(error);
    const auto outputs = module_->execute(method, inputs);
    put(outputs.error());
    if (!outputs.ok()) return;
    put_values(*outputs);
    put_values(inputs);
  }

 private:
  // One of a fixed size, as on a microcontroller. For a negative size, the Module uses the heap.
  std::unique_ptr<MemoryAllocator> get_allocator() {
    const auto size = get();
    if (size < 0) return nullptr;
    return std::make_unique<MemoryAllocator>(size, reinterpret_cast<uint8_t*>(of_program_.allocate(size)));
  }

  std::unique_ptr<DataLoader> in_buffer(const std::string& path) {
    if (path.empty()) return nullptr;
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    const size_t size = file ? static_cast<size_t>(file.tellg()) : 0;
    char* contents = of_program_.allocate(size);
    file.seekg(0).read(contents, size);
    return std::make_unique<BufferDataLoader>(contents, size);
  }

  EValue get_tensor() {
    const auto type = static_cast<aten::ScalarType>(get());
    std::vector<aten::SizesType> sizes(get());
    std::vector<aten::DimOrderType> order(sizes.size());
    for (auto& size : sizes) size = get();
    for (auto& axis : order) axis = get();
    const size_t size = get();
    char* data = of_call_.allocate(size);
    get(data, size);
    return *tensors_.emplace_back(make_tensor_ptr(sizes, data, order, {}, type));
  }

  EValue get_value() {
    switch (get()) {
      case kTensor: return get_tensor();
      case kInt: return get();
      case kDouble: return get<double>();
      case kBool: return get() != 0;
      case kString: {
        const size_t size = get();
        char* text = of_call_.allocate(size);
        get(text, size);
        return new (of_call_.allocate(sizeof(ArrayRef<char>))) ArrayRef<char>(text, size);
      }
      default: return {};
    }
  }

  // The caller gives the memory of the outputs that the file leaves unplanned.
  Error provide_outputs(const std::string& method) {
    const auto meta = module_->method_meta(method);
    if (!meta.ok()) return meta.error();
    for (size_t index = 0; index < meta->num_outputs(); ++index) {
      if (meta->output_tag(index).get() != Tag::Tensor) continue;
      const auto output = meta->output_tensor_meta(index);
      if (output->is_memory_planned() || output->nbytes() == 0) continue;
      const std::vector<aten::SizesType> sizes(output->sizes().begin(), output->sizes().end());
      const auto tensor = make_tensor_ptr(sizes, of_call_.allocate(output->nbytes()), output->scalar_type());
      if (const auto error = module_->set_output(method, *tensor, index); error != Error::Ok) return error;
    }
    return Error::Ok;
  }

  Memory of_program_, of_call_;
  std::vector<TensorPtr> tensors_;
  std::unique_ptr<Module> module_;
};

// Answers with the status, and then the bytes that are allocated.
void put_heap() {
  const auto heap = mallinfo();
  put(Error::Ok);
  put(int64_t{heap.uordblks} + heap.hblkhd);
}

// Dying of the signal would make the emulator leave a core dump in the user's folder.
void exit_with(int signal) { std::_Exit(128 + signal); }

Error set_options_of_a_phone() {
  BackendOptions<2> options;
  options.set_option("weight_cache_enabled", true);
  options.set_option("workspace_sharing_mode", kGlobalWorkspace);
  return set_option("XnnpackBackend", options.view());
}

}  // namespace

int main() {
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP}) std::signal(signal, exit_with);
  runtime_init();
  const threadpool::NoThreadPoolGuard one_thread;
  put(set_options_of_a_phone());
  std::map<int64_t, LoadedProgram> programs;
  while (true) {
    std::fflush(stdout);
    const auto command = get();
    const auto id = get();
    if (command == kLoad) put(programs[id].load());
    if (command == kCall) programs.at(id).call();
    if (command == kDrop) programs.erase(id);
    if (command == kHeap) put_heap();
  }
}
