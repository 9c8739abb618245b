// The module of the kernels that every model needs, and that no weight format affects.
#include "attend_split.cuh"
#include "attend_tiled.cuh"
#include "quantize_rows.cuh"
#include "rotate.cuh"
#include "routing.cuh"
#include "rows.cuh"
#include "shortlist.cuh"
