//! Functions that only answer "not supported". NVIDIA's `cuda-core` package fails to start if they are missing.

use crate::base::error::Error;

exports! {
    fn cuGraphChildGraphNodeGetGraph @ 10000 | cuGraphExecUpdate @ 10020 | cuGraphExecUpdate_v2 @ 12000
        | cuGraphNodeSetParams @ 12020 | cuGraphicsUnregisterResource @ 3000
        | cuMemPoolImportFromShareableHandle @ 11020 | cuGraphNodeFindInClone @ 10000
        | cuGraphReleaseUserObject @ 11030 | cuGraphRetainUserObject @ 11030 | cuGraphicsUnmapResources @ 3000
        | cuGraphicsUnmapResources_ptsz @ 7000 | cuGreenCtxStreamCreate @ 12050 | cuIpcOpenEventHandle @ 4010
        | cuLaunchHostFunc @ 10000 | cuLaunchHostFunc_ptsz @ 10000 | cuLaunchHostFunc_v2 @ 13010
        | cuLaunchHostFunc_v2_ptsz @ 13010 | cuLinkDestroy @ 5050 | cuMemPoolImportPointer @ 11020
        | cuMemPoolSetAccess @ 11020 | cuMipmappedArrayGetLevel @ 5000 | cuSurfObjectCreate @ 5000
        | cuSurfObjectDestroy @ 5000 | cuTexObjectCreate @ 5000 | cuTexObjectDestroy @ 5000
        | cuUserObjectCreate @ 11030 | cuUserObjectRelease @ 11030 () {
        Err(Error::NotSupported)
    }
}
