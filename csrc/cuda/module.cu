// Python bindings of the CUDA kernels. It only queues work on the caller's stream: it neither
// allocates nor waits, so it is safe under graph capture.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "binding.h"

namespace fastmb {
namespace {

void check_status(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Launches kernels on one stream, whose device is current for this object's lifetime.
class StreamLauncher {
 public:
  StreamLauncher(int device_index, std::uintptr_t stream)
      : device_index_(device_index), stream_(reinterpret_cast<cudaStream_t>(stream)) {
    check_status(cudaGetDevice(&previous_device_index_));
    // Also if the device is current: a thread that has not used it yet has no context.
    check_status(cudaSetDevice(device_index));
  }
  StreamLauncher(const StreamLauncher&) = delete;
  ~StreamLauncher() {
    if (previous_device_index_ != device_index_) cudaSetDevice(previous_device_index_);
  }

  template <class Kernel, class... Arguments>
  void operator()(Kernel kernel, dim3 grid, int block_threads,
                  const Arguments&... arguments) const {
    if (grid.x == 0) return;
    const cudaLaunchConfig_t config{grid, dim3(block_threads), 0, stream_};
    check_status(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  int device_index_, previous_device_index_;
  cudaStream_t stream_;
};

__global__ void probe_kernel() {}

// Raises if this driver or device cannot run the module's kernels.
void probe(int device_index, std::uintptr_t stream) {
  StreamLauncher(device_index, stream)(probe_kernel, dim3(1), 1);
}

}  // namespace
}  // namespace fastmb

PYBIND11_MODULE(_cuda, m) {
  m.def("probe", fastmb::probe, pybind11::arg("device_index"), pybind11::arg("stream"));
  fastmb::define_kernel_functions<fastmb::StreamLauncher>(m);
}
