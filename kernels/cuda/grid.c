#include "kernels/cuda/grid.h"

cudaError_t grid_launch(Grid grid, cudaStream_t stream)
{
    GridKernel kernel = makes_blocks(&grid.formula) ? grid_block_kernel(grid.formula.block)
                                                    : grid_element_kernel(grid.formula.operation);
    dim3 blocks = {(unsigned)divide_up(grid.elements, GRID_TILE), 1, 1};
    dim3 threads = {kernel.threads, 1, 1};
    void *arguments[] = {&grid};
    return cudaLaunchKernel(kernel.function, blocks, threads, arguments, 0, stream);
}

cudaError_t grid_load(void)
{
    struct cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, grid_element_kernel(OP_CAST).function);
}
